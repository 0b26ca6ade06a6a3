"""Evaluation runs: config → prepare → plan → schedule → worker → aggregate. `runner` drives them."""
