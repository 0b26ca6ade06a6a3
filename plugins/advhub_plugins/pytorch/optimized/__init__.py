"""An optimized copy of a module, which proposes adversarial examples faster than the original.

`tracing` finds the layers that can be fused, `rewrite` builds the copy, and `runner` verifies and runs it.
"""
