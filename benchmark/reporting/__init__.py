"""What the report is made from: runs read from their folders, their statistics, and plots."""
