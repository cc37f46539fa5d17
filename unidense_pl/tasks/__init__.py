"""What a dense task is, how it is scored, and benchmarks of such tasks, of which Taskonomy is one."""
