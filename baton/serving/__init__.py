"""What a balancer and a replica have in common: calls that resume, and the listeners in front of them."""
