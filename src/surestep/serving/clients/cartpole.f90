! A cart-pole that owns its loop (Barto, Sutton and Anderson 1983), with CartPole-v1's numbers.
!
!     gfortran -O2 surestep.c surestep.f90 cartpole.f90 -o cartpole
!     surestep serve --launch ./cartpole --copies 2 --steps 100k
program cartpole
  use, intrinsic :: iso_c_binding, only: dp => c_double
  use surestep
  implicit none
  integer, parameter :: position = 1, speed = 2, angle = 3, spin = 4, max_steps = 500
  real(dp), parameter :: gravity = 9.8_dp, mass = 1.1_dp, pole_mass = 0.1_dp, half_pole = 0.5_dp
  real(dp), parameter :: force = 10, dt = 0.02_dp, max_position = 2.4_dp, max_angle = 0.20943951_dp
  type(surestep_server) :: server
  real(dp) :: state(4), action(1)
  integer :: policy, step
  logical :: has_fallen

  call take_seed()
  call server%connect()
  policy = server%declare('{"box": 4}', '{"discrete": 2}')
  do while (server%running())
    call random_number(state)
    state = 0.1_dp * state - 0.05_dp
    do step = 1, max_steps
      call server%act(policy, state, 1.0_dp, action)  ! an episode's first reward is ignored
      call advance(merge(force, -force, action(1) > 0))
      has_fallen = abs(state(position)) > max_position .or. abs(state(angle)) > max_angle
      if (has_fallen .or. .not. server%running()) exit
    end do
    call server%report(policy, "distance", abs(state(position)))
    call server%end_episode(policy, state, 1.0_dp, truncated=.not. has_fallen)
  end do
  call server%disconnect()

contains

  subroutine advance(applied)
    real(dp), intent(in) :: applied
    real(dp) :: sine, cosine, push, turn
    sine = sin(state(angle))
    cosine = cos(state(angle))
    push = (applied + pole_mass * half_pole * state(spin)**2 * sine) / mass
    turn = (gravity * sine - cosine * push) / (half_pole * (4 / 3.0_dp - pole_mass * cosine**2 / mass))
    state = state + dt * [state(speed), push - pole_mass * half_pole * turn * cosine / mass, &
                          state(spin), turn]
  end subroutine

  subroutine take_seed()
    character(20) :: text
    integer :: status, seed, count, i
    call get_environment_variable("SURESTEP_SEED", text, status=status)
    if (status /= 0) return
    read (text, *) seed
    call random_seed(size=count)
    call random_seed(put=[(ieor(seed, 7919 * i), i = 1, count)])
  end subroutine
end program
