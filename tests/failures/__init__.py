"""Programs that go wrong, and how ranks start and shut down."""
