"""An evaluator's state as bytes, and the merging of several."""
