# Fig. 4: a load-balancing loss in place of the mutual information.
variant: load-balancing
branch: pretrain
stages:
  pretrain:
    model:
      init_args:
        load_balancing: true
