"""The one worker loop. It runs units, and knows nothing of what they are."""
