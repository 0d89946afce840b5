"""What passes ask about stages without changing them."""
