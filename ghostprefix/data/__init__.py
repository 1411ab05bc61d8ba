"""The one data reader: files (files.py) hold rows (rows.py), which are documents, which become a corpus."""
