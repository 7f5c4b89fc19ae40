"""Dialogs, which collect arguments and delegate the work to the state layer."""
