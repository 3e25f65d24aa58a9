"""Making and reading one vector for each slide or patient, and the attention that each patch was given."""
