"""The folder that `python -m npucc.npu` puts on the path. Nothing else imports from it."""
