"""The one data reader: files hold rows, which are documents, which become a corpus of tokens."""
