"""What an evaluator holds between updates, and its serialized form."""
