"""The ways of running a model: PyTorch, OpenVINO and int8."""
