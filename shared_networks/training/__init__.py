"""From labelled cases to weights."""
