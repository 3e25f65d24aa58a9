"""Signs of life from long, quiet steps, by which a supervisor tells a slow worker from one that hangs."""

import threading

working = threading.Event()  # set by such steps as they advance; the worker's reporter clears it
