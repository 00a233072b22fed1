"""Generated inputs. Each `ensure_` function writes its input to the work directory once, and then reuses it."""
