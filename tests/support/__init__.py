"""What tests share. `user_code/` stands for a user's folder, so its modules have bare names."""
