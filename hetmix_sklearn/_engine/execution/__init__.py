"""Where and how work is done: the rows, passes over them, parallel tasks, and their costs."""
