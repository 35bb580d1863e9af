from baton_launcher.cli.app import main

main()
