"""`wsi-features view`: the cohort in a browser, with each slide zoomable. It only reads."""
