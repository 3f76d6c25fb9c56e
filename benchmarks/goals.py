def report(*goals):
    """Print each (what, figure, most). Returns whether any was missed, for the exit status."""
    for what, figure, most in goals:
        print(f"{'met   ' if figure <= most else 'MISSED'} {figure:.2f} {what} (at most {most})")
    return any(figure > most for _, figure, most in goals)
