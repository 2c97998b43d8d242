! An application in smarties' manner, which is to name the sign of its state. guess.cpp starts it.
subroutine play(comm) bind(c, name="play")
  use, intrinsic :: iso_c_binding
  use smarties
  implicit none
  type(c_ptr), value :: comm
  real(c_double), target :: state(1), action(1)
  real(c_double) :: reward

  call smarties_setStateActionDims(comm, 1, 1)
  call smarties_setActionOptions(comm, 2, 0)
  do
    call smarties_getNormalRandom(comm, sampled=state)
    call smarties_sendInitState(comm, c_loc(state), 1)
    call smarties_recvAction(comm, c_loc(action), 1)
    reward = merge(1, 0, (action(1) > 0.5) .eqv. (state(1) > 0))
    call smarties_sendTermState(comm, c_loc(state), 1, reward)
  end do
end subroutine
