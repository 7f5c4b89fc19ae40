"""Export of reviewed labels as tables, question-answer records and trainer directories."""
