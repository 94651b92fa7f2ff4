// Moving a slider on a touch screen, where the slider itself takes no presses (see style.css).
// Left to itself it would jump to a finger that scrolls, and Chromium would let no pinch start on it.
"use strict";

const LEAST_DRAG = 5;  // pixels sideways. A tap wobbles by less.

/** Where a slider's thumb is and can go, in the window. It is as wide as the slider is high. */
function trackOf(slider) {
  const {left, right, top, height} = slider.getBoundingClientRect(), radius = height / 2;
  const x = scale(0, Number(slider.max), left + radius, right - radius);
  return {x, top, radius, thumb: x(slider.valueAsNumber)};
}

/** The box around a slider takes its presses. keep() returns a function that restores the setting as it is now. */
function moveFromBox(box, slider, keep) {
  let grip = null;

  function moveTo(pixel) {
    const before = slider.value;
    slider.value = Math.round(trackOf(slider).x.valueAt(pixel));
    if (slider.value !== before) slider.oninput();
  }

  box.onpointerdown = ({target, pointerId, pointerType, isPrimary, button, clientX, clientY}) => {
    const {top, radius, thumb} = trackOf(slider), isOnThumb = Math.abs(clientX - thumb) <= radius;
    if (target !== box || clientY < top || !isPrimary || button) return;
    if (!isOnThumb && pointerType !== "mouse") return;  // a finger on the track means to scroll
    grip = {pointerId, clientX, clientY, from: isOnThumb ? thumb : clientX, isDrag: !isOnThumb, restore: keep()};
    box.setPointerCapture(pointerId);
    if (grip.isDrag) moveTo(clientX);
  };
  box.onpointermove = ({pointerId, clientX, clientY}) => {
    if (grip?.pointerId !== pointerId) return;
    const across = clientX - grip.clientX, down = clientY - grip.clientY;
    grip.isDrag ||= Math.abs(across) > Math.max(LEAST_DRAG, Math.abs(down));
    if (grip.isDrag) moveTo(grip.from + across);
  };
  box.onpointerup = () => {
    if (grip) slider.focus({preventScroll: true});
    grip = null;
  };
  box.onpointercancel = () => {  // the browser has taken it for a scroll or a pinch
    if (grip?.isDrag) grip.restore();
    grip = null;
  };
}
