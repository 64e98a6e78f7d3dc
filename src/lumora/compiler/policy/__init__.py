"""What is preferred, among what the passes allow. No answer given here can make a program wrong."""
