"""The parts of a screen. They show a plan or a job, and never work one out."""
