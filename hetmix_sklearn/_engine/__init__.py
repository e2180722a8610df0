"""The machinery that fits any mixture. It knows no particular model."""
