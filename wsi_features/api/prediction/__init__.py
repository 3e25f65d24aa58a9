"""From a trained model and features or slides to their answers."""
