"""The adapter to Transformers: every use of what it does not document is in this package.

`modules` recognises its classes by name, so it is safe to import anywhere. `loading` and
`quantizer` import Transformers, which takes seconds.
"""
