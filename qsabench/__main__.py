from qsabench.cli import main

main()
