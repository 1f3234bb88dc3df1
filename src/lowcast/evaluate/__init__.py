"""Score a candidate's answers against a reference's, hold the score to criteria, and give the verdict."""
