// Dragging a slider's thumb, or the needle, on a touch screen. A slider there takes no presses itself (see
// style.css): it would jump to a finger that scrolls, and Chromium would let no pinch start on it.
// A thumb is {grab, moveTo, release}. grab(event) gives the pixel that it is dragged from, or null for a miss.
"use strict";

const LEAST_DRAG = 5;  // pixels sideways. A tap wobbles by less.
const LEAST_SCROLL = 20;  // pixels up or down: the finger has left the thumb
const DOT_REACH = 22;  // pixels from a dot's middle, within which a finger holds it

/** Where a slider's thumb is and can go, in the window. It is as wide as the slider is high. */
function trackOf(slider) {
  const {left, right, top, height} = slider.getBoundingClientRect(), radius = height / 2;
  const x = scale(0, Number(slider.max), left + radius, right - radius);
  return {x, top, radius, thumb: x(slider.valueAsNumber)};
}

/** The box around a slider takes its presses. */
function sliderThumb(box) {
  const slider = box.querySelector("[type=range]");
  function moveTo(pixel) {
    const before = slider.value;
    slider.value = Math.round(trackOf(slider).x.valueAt(pixel));
    if (slider.value !== before) slider.oninput();
  }
  function grab({target, pointerType, clientX, clientY}) {
    const {top, radius, thumb} = trackOf(slider);
    if (target !== box || clientY < top) return null;
    if (Math.abs(clientX - thumb) <= radius) return thumb;
    return pointerType === "mouse" ? clientX : null;  // a finger on the track means to scroll
  }
  return {grab, moveTo, release: () => slider.focus({preventScroll: true})};
}

/** A chart's handle, for a finger. A mouse drags from anywhere in the chart. */
function dotThumb(svg, moveTo) {
  function grab({pointerType, offsetX, offsetY}) {
    const {cx: {baseVal: x}, cy: {baseVal: y}} = svg.querySelector(".handle");
    return pointerType !== "mouse" && Math.hypot(offsetX - x.value, offsetY - y.value) <= DOT_REACH ? x.value : null;
  }
  return {grab, moveTo};
}

/** start() is called as the thumb is taken hold of, and returns a function that undoes the drag. */
function dragThumb(box, thumb, start) {
  let grip = null;  // its `from` is null for a finger that missed the thumb, and can only scroll

  function giveUp() {
    if (grip?.isDrag) grip.restore();
    grip = null;
  }

  box.addEventListener("pointerdown", event => {
    const {pointerId, pointerType, isPrimary, button, clientX, clientY} = event;
    if (!isPrimary || button) return;
    const from = thumb.grab(event);
    if (from === null && pointerType === "mouse") return;
    grip = {pointerId, clientX, clientY, from, farthest: 0, isDrag: false, scrollFrom: null};
    if (from === null) return;
    grip.restore = start();
    box.setPointerCapture(pointerId);
    if (pointerType === "mouse") thumb.moveTo(from);
  });
  box.addEventListener("pointermove", ({pointerId, pointerType, clientX, clientY}) => {
    if (grip?.pointerId !== pointerId) return;
    const across = clientX - grip.clientX, down = clientY - grip.clientY;
    if (grip.from !== null) grip.farthest = Math.max(grip.farthest, Math.abs(across));
    // A browser does not scroll for a finger that set off sideways, however it goes on. So that is done here.
    const turnsToScroll = pointerType !== "mouse" && Math.abs(down) > Math.max(LEAST_SCROLL, grip.farthest);
    if (grip.scrollFrom === null && turnsToScroll) {
      if (grip.isDrag) grip.restore();
      Object.assign(grip, {isDrag: false, scrollFrom: scrollY + down});
    }
    if (grip.scrollFrom !== null) return scrollTo(scrollX, grip.scrollFrom - down);
    if (grip.from !== null && !grip.isDrag && Math.abs(across) > Math.max(LEAST_DRAG, Math.abs(down))) {
      grip.isDrag = true;
      grip.from -= Math.sign(across) * LEAST_DRAG;  // so the thumb sets off from where it is, and skips no stop
    }
    if (grip.isDrag) thumb.moveTo(grip.from + across);
  });
  box.addEventListener("pointerup", () => {
    if (grip?.scrollFrom === null && grip.from !== null) thumb.release?.();
    grip = null;
  });
  box.addEventListener("pointercancel", giveUp);  // the browser has taken it for a scroll or a pinch
  addEventListener("pointerdown", giveUp, {capture: true});  // a second finger, anywhere
}
