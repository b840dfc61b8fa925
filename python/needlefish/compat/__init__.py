"""Stand-ins for other libraries' operators: import `marlin` or `torchao` from here."""
