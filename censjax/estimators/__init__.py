"""The fits that users call: each joins the inputs, the core and a result."""
