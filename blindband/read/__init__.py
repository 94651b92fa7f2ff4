"""Stack text and config files, read into layers."""
