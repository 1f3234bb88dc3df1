"""Files that go into generated projects as they are."""
