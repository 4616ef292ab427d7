"""Look-alikes of other libraries' interfaces. They translate, and hold no training logic."""
