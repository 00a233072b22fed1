"""One module for each section. Its `run_section(context)` takes the measurements, and returns a `SectionResult`."""
