"""What a comparison of candidates found, how sure that is, and how it is shown. No model runs here."""
