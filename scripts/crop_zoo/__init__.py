"""The build of the ready crop models from public image collections."""
