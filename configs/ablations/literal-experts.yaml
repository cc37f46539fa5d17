# The paper's experts to the letter: free top-k, and one key and value for all heads.
variant: literal-experts
branch: pretrain
stages:
  pretrain:
    model:
      init_args:
        backbone:
          init_args:
            grouped: false
