"""`report.html`: one offline page on a finished reconstruction or object scan."""
