"""The user's data for calibration, fit, smoke and compare: files, their records, chats and images."""
