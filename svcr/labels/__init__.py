"""`svcr label`: predicted boxes and masks, written in the formats that supervised models train on."""
