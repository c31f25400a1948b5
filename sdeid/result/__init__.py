"""What a fit returns and a run saves: the typed result, its views, and its file."""
