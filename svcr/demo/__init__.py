"""`svcr demo`: the full pipeline on generated scenes, with no data set and no GPU."""
