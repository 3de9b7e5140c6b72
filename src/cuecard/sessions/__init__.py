"""Where conversations are kept, behind one small protocol."""
