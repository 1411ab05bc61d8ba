"""Write what commands produce: files, model cards, tables, figures and progress."""
