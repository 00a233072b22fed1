"""`svcr report`: a self-contained HTML page about one run, two runs, or a file of labels."""
