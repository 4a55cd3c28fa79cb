"""Users' models: their source files, their import, their settings and the check of their contract.

A plug-in is a plain `nn.Module` or a `ModelSettings`, named as `module:Class` or by an entry point.
"""
