"""What a finished map says about its errors."""
