"""What is optimized: one file for each method, with its pure maths beside it. Private."""
