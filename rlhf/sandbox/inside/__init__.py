"""What runs inside the sandbox. These files import each other by their bare names, and nothing else of the package."""
